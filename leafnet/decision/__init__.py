"""From the scores of a plant's leaves to probabilities, a verdict, a tag check and distances between classes.

It needs only numpy. Every command and page answers through it, so that no two of them can disagree.
"""
