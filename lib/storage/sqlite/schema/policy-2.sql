ALTER TABLE keys ADD COLUMN revision INTEGER NOT NULL DEFAULT 1;
CREATE INDEX keys_by_revision ON keys (revision);
