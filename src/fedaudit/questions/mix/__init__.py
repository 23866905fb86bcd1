"""Can an observer read a site's mix of classes, such as its rate of an outcome?"""
