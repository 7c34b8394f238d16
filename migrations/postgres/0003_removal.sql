-- Until this time a collector's removal of the block from the volume may still take effect.
ALTER TABLE blocks ADD COLUMN removing_until BIGINT;
