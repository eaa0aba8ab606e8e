"""The running daemon: watched runs, notifications, HTTP and the loop that drives them."""
