/* Scheduling of background threads, which must not delay the admission thread. */
#pragma once

/* Move the calling thread to SCHED_BATCH and add `niceness` to its nice value. Later calls do nothing. */
void tg_thread_lower_priority(int niceness);
