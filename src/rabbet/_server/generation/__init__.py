"""What the APIs share of a request and its reply: the field checks, the options, and rabbet's own fields."""
