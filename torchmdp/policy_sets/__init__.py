"""Finite sets of policies: their construction, visitation features and sampling."""
