"""The unlearning question: does honouring a deletion request give away what it was about?"""
