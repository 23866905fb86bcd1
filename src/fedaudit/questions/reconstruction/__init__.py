"""Can they rebuild the records?"""
