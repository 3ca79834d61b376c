/* Shared by the datapath benchmarks: the baseline programs, generated tenants, and table output. */
#pragma once

#include "tests/bench/peers.h"
#include "tests/support/datapath_fixture.h"

#define NO_TARGET 0
#define TOLERANCE_NS 3

void load_baselines(const char *object);
int get_baseline_program(const char *name);
int get_baseline_map(const char *name);

/* Configure the textbook limiter with the tenants that open_with_tenants creates. */
void configure_baselines(uint32_t tenants, uint32_t sources, uint32_t ns_per_token);

/* Every limit is set, and too high to refuse anything. */
struct tg_datapath_limits make_high_limits(void);

/* Tenant i is "t<i>", with a /26 and a /64 that contain get_tenant_address(i). The host has high limits. */
void open_with_tenants(struct fixture *fixture, const char *interface, uint32_t count,
                       struct tg_datapath_limits limits);
struct tg_endpoint get_tenant_address(uint32_t tenant, bool ipv6);

double sort_and_get_median(double *values, size_t count);

void print_heading(const char *title, const char *unit);

/* Print one comparison. The target is met if `measured` <= `target` * `baseline` + `tolerance`. */
void print_row(const char *name, double measured, const char *baseline_name, double baseline, double target,
               double tolerance);
