/*
 * A compact graph of parent and retry edges, for finding the calls reachable from a few. Nodes are 32-bit
 * hashes, so there can be false positives, but no false negatives.
 */
#pragma once

#include "lib/storage/ledger_entry.h"

#include <glib.h>

struct tg_call_graph;

struct tg_call_graph *tg_call_graph_new(void);
void tg_call_graph_free(struct tg_call_graph *graph);

typedef struct tg_call_graph tg_call_graph;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(tg_call_graph, tg_call_graph_free)

/* Add the edges of `entry`. `missing` is true if the caller has not loaded the entry. */
void tg_call_graph_add(struct tg_call_graph *graph, const struct tg_ledger_entry *entry, bool missing);

/* Mark the calls reachable from `entries`. Returns whether any of them was added as `missing`. */
bool tg_call_graph_find_reachable(struct tg_call_graph *graph, const GPtrArray *entries);

/* Whether tg_call_graph_find_reachable marked the call of `entry`. */
bool tg_call_graph_is_reachable(const struct tg_call_graph *graph, const struct tg_ledger_entry *entry);
