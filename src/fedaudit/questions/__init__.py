"""One package for each question that an audit can ask, and what their games share."""
