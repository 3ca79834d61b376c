#include "agent/admission/adaptive_concurrency.h"

#define SLACK_DIVISOR 8 /* the replicas' queue is kept at their running count over this */
#define DOUBLINGS_MAX 16
#define LIMIT_TTL (30 * TG_SECOND) /* the limit is removed this long after the last saturation */

/* The gateway picks the replica, so only the shortest queue counts: limiting calls for one busy replica
 * would leave the others idle. */
static struct tg_replica_load combine_loads(const struct tg_replica_load *loads, int count)
{
    int64_t total = 0, min_waiting = INT64_MAX;
    bool full = true;

    for (int i = 0; i < count; i++) {
        total += loads[i].running + loads[i].waiting;
        min_waiting = MIN(min_waiting, loads[i].waiting);
        full &= loads[i].cache_full && loads[i].running;
    }
    return (struct tg_replica_load){total - min_waiting * count, min_waiting * count, full};
}

void tg_adaptive_concurrency_update(struct tg_adaptive_concurrency *concurrency,
                                    const struct tg_replica_load *loads, int count, int64_t running_count,
                                    int64_t queued_count, tg_time now)
{
    struct tg_replica_load load = combine_loads(loads, count);
    int64_t slack = MAX(load.running / SLACK_DIVISOR, count);
    /* Some of our calls are in transit, and some of the backend's queue may not be ours. The target does
     * not depend on the previous limit, so a stale report cannot lower it repeatedly. */
    int64_t target = MAX(load.running, running_count - load.waiting) + slack;
    bool is_limiting = concurrency->limit && queued_count && running_count >= concurrency->limit;
    bool was_saturated = concurrency->saturated;

    concurrency->saturated = load.waiting || load.cache_full;
    if (concurrency->saturated)
        concurrency->saturated_at = now;
    concurrency->unsaturated_reports =
        is_limiting && !concurrency->saturated ? concurrency->unsaturated_reports + 1 : 0;
    /* The limit rises by 1 whenever a call ends, so that load from other sources cannot starve the model. */
    if (load.waiting > slack || load.cache_full)
        concurrency->limit = CLAMP(running_count + concurrency->call_ended, 1, target);
    else if (now - concurrency->saturated_at >= LIMIT_TTL)
        concurrency->limit = 0;
    else if (concurrency->unsaturated_reports)
        concurrency->limit =
            running_count + (slack << MIN(concurrency->unsaturated_reports - 1, DOUBLINGS_MAX));
    else if (concurrency->limit || (concurrency->saturated && was_saturated))
        concurrency->limit = MAX(concurrency->limit, target);
    concurrency->call_ended = false;
    concurrency->replica_count = count;
    concurrency->backend_waiting = 0;
    for (int i = 0; i < count; i++)
        concurrency->backend_waiting += loads[i].waiting;
}
