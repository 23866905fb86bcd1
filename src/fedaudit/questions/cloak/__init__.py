"""What an arm with AugMixCloak adds to an audit: its gate's rates, its tuner and its picture."""
