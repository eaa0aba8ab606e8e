"""From what the rules find to alerts, incidents and a verdict."""
