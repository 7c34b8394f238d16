//! The filesystem, free of the kernel.
