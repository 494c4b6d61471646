"""Probes of representations."""

from noisyrep.heads.migrations import offer_moved_classes

offer_moved_classes()  # pickled estimators of format 1 name modules of this package
