"""Was this record, or this patient, trained on?"""
