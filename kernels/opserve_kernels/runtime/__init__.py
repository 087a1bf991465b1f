"""What both back ends share at run time: the executor and the kernel caches."""
