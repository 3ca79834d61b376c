/*
 * Copies state from pinned maps to maps of other sizes or a later layout, under traffic. Most is copied
 * before the programs are replaced; the old programs' last changes are copied afterwards.
 */
#pragma once

#include "agent/datapath/slots.h"

typedef struct tg_migration tg_migration_t;

/* Copy from the maps pinned in `old_dir` to those of `bpf`. NULL if there are none with a known layout. */
struct tg_migration *tg_migration_begin(const char *old_dir, const struct tg_bpf_object *bpf,
                                        struct tg_slots *slots);

/* Copy the final flows and counters. Call it once the old programs are detached. */
void tg_migration_finish(struct tg_migration *migration);

void tg_migration_free(struct tg_migration *migration);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_migration_t, tg_migration_free)
