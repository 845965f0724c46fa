"""A record's fields: parsing them, looking them up and accounting for them."""
