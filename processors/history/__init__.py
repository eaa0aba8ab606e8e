"""Every value that a run has logged. The store keeps it; here are its entries, and what is made from them."""
