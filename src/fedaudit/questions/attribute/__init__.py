"""Can an observer read a hidden column of a record that it otherwise knows?"""
