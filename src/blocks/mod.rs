//! File data in memory and in caches. Knows no paths.
