-- Until this time a collector's removal of the block from the volume may still take effect.
ALTER TABLE blocks ADD COLUMN removing_until BIGINT;

-- With the sum, a search by version and a search by path can each use only their own index. A
-- planner whose statistics lag would take the other, and read the whole collection.
DROP INDEX entries_by_version;
CREATE INDEX entries_by_version ON entries ((collection + 0), version);
