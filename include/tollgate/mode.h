/* The enforcement mode of a tenant or the host, shared by the policy, the agent and the BPF programs. */
#pragma once

enum __attribute__((packed)) tg_mode {
    TG_ENFORCE,
    TG_OBSERVE,   /* count what would be refused, and pass it */
    TG_SUSPENDED, /* refuse everything */
    TG_MODE_COUNT,
};
