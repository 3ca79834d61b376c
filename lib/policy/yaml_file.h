/* Reads and writes YAML policy files. */
#pragma once

#include "lib/policy/policy.h"

#include <stdio.h>

#define TG_POLICY_FILE_MAX (256 << 20)

/* Add each object in the file `path` ("-" is standard input) to `change`. An error names the file and line.
 */
[[nodiscard]] int tg_yaml_read(const char *path, struct tg_change *change, struct tg_error *err);

/* Write `objects`, which must be sorted by kind, in the format that tg_yaml_read() accepts. */
[[nodiscard]] int tg_yaml_write(FILE *file, const GPtrArray *objects, struct tg_error *err);
