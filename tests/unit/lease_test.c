/* The host's side of leasing, with scripted replies. fleet_simulation tests the database's side. */
#include "agent/admission/lease/lease_renewal.h"
#include "tests/support/admission_fixture.h"

static void on_due(void *)
{
}

static void disconnected_host_without_a_share_refills_from_its_last_reply(void **)
{
    struct tg_lease_request request;

    set_policy("tenant t token_rate=1000/s");
    tg_leases_start(fixture.admission, on_due, NULL);
    assert_queued(reserve("a input_tokens=199 max_tokens=1"));
    assert_true(tg_leases_take_request(fixture.admission, fixture.now, &request));

    /* The other host still has all of the rate, and only this call is paid for. */
    struct tg_lease_reply reply = {request.start, request.end, .rates[1] = {.prepaid = 200, .level = 1000}};

    tg_leases_apply_reply(fixture.admission, &request, &reply, fixture.now);
    assert_int_equal(get_queued_result("a")->refusal.code, TG_OK);
    assert_queued(reserve("b input_tokens=199 max_tokens=1"));
    advance_clock(600);
    tg_leases_set_disconnected(fixture.admission, true, 2, fixture.now);
    assert_int_equal(get_queued_result("b")->refusal.code, TG_OK);
    assert_refused(reserve("c input_tokens=199 max_tokens=1"), "rate_limited tenant token_rate");
    advance_clock(200);
    assert_granted(reserve("c input_tokens=199 max_tokens=1"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(disconnected_host_without_a_share_refills_from_its_last_reply),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
