"""The schema language: parsing it, matching samples against it, and inferring it from data."""
