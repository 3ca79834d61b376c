/* The digest of a request's body. */
#include "agent/admission/digest_key.h"
#include "gateway/meter/digest.h"
#include "tests/support/admission_fixture.h"

#define KEY "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
#define OTHER_KEY "ff0102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

static char body[3 * TG_DIGEST_HEAD_BYTES];

static char *compute_digest(const char *key, size_t length, size_t chunk_bytes)
{
    char *text = g_malloc(TG_DIGEST_HEX_SIZE);
    struct tg_digest digest;

    tg_digest_init(&digest, key, "/v1/messages", strlen("/v1/messages"));
    for (size_t offset = 0; offset < length; offset += chunk_bytes)
        tg_digest_update(&digest, body + offset, MIN(chunk_bytes, length - offset));
    tg_digest_finish(&digest, text);
    return text;
}

/* The value is that of `b2sum -l 128`, and of what ledgers already hold. */
static void up_to_64_kib_it_is_blake2b_with_or_without_a_key(void **)
{
    g_autofree char *plain = compute_digest(NULL, TG_DIGEST_HEAD_BYTES, 1000),
                    *keyed = compute_digest(KEY, TG_DIGEST_HEAD_BYTES, 999);

    assert_string_equal(plain, "c054b737fd513491b687fed5217e9cc9");
    assert_string_equal(keyed, plain);
}

static void past_64_kib_it_depends_on_the_key_and_each_byte_but_not_on_chunking(void **)
{
    g_autoptr(GRand) rng = g_rand_new_with_seed(1);

    for (int i = 0; i < 50; i++) {
        size_t length =
            i ? g_rand_int_range(rng, TG_DIGEST_HEAD_BYTES + 1, sizeof(body)) : TG_DIGEST_HEAD_BYTES + 1;
        size_t index = i % 2 ? (size_t)g_rand_int_range(rng, 0, length) : length - 1;
        g_autofree char *whole = compute_digest(KEY, length, length),
                        *other = compute_digest(OTHER_KEY, length, length);
        g_autofree char *split = compute_digest(KEY, length, g_rand_int_range(rng, 1, 70000));
        g_autofree char *longer = compute_digest(KEY, length + 1, length);

        body[index] ^= 1;

        g_autofree char *changed = compute_digest(KEY, length, length);

        body[index] ^= 1;
        assert_string_equal(split, whole);
        assert_string_not_equal(other, whole);
        assert_string_not_equal(longer, whole);
        assert_string_not_equal(changed, whole);
    }
}

static char *compute_fast_digest(uint8_t key_byte, const char *prefix, const char *text, size_t split)
{
    struct tg_digest_secret secret;
    char *hex = g_malloc(TG_DIGEST_HEX_SIZE);
    struct tg_digest digest;

    memset(secret.key, key_byte, sizeof(secret.key));
    tg_digest_init_fast(&digest, &secret, prefix, strlen(prefix));
    tg_digest_update(&digest, text, split);
    tg_digest_update(&digest, text + split, strlen(text) - split);
    tg_digest_finish(&digest, hex);
    return hex;
}

static void the_fast_digest_depends_on_the_key_prefix_and_body_but_not_on_chunking(void **)
{
    g_autofree char *whole = compute_fast_digest(1, "/a", "body", 0);
    g_autofree char *split = compute_fast_digest(1, "/a", "body", 2);
    g_autofree char *other_key = compute_fast_digest(2, "/a", "body", 0);
    g_autofree char *other_prefix = compute_fast_digest(1, "/ab", "ody", 0);
    g_autofree char *other_body = compute_fast_digest(1, "/a", "bodY", 0);

    assert_string_equal(split, whole);
    assert_string_not_equal(other_key, whole);
    assert_string_not_equal(other_prefix, whole);
    assert_string_not_equal(other_body, whole);
}

static void a_whole_body_digest_depends_on_the_secret_prefix_and_each_byte(void **)
{
    char text[200] = {}, expected[TG_DIGEST_HEX_SIZE], actual[TG_DIGEST_HEX_SIZE];
    struct tg_digest_secret secret;

    for (int use_gmac = 0; use_gmac <= 1; use_gmac++) {
        tg_digest_secret_generate(&secret);
        secret.has_gmac &= use_gmac;
        tg_digest_compute(&secret, "/a", 2, text, sizeof(text), expected);
        for (size_t i = 0; i < sizeof(text); i++) {
            text[i] = 1;
            tg_digest_compute(&secret, "/a", 2, text, sizeof(text), actual);
            assert_string_not_equal(actual, expected);
            text[i] = 0;
            tg_digest_compute(&secret, "/a", 2, text, i, actual);
            assert_string_not_equal(actual, expected);
        }
        tg_digest_compute(&secret, "/a", 2, text, sizeof(text), actual);
        assert_string_equal(actual, expected);
        tg_digest_compute(&secret, "/b", 2, text, sizeof(text), actual);
        assert_string_not_equal(actual, expected);
        tg_digest_secret_generate(&secret);
        secret.has_gmac &= use_gmac;
        tg_digest_compute(&secret, "/a", 2, text, sizeof(text), actual);
        assert_string_not_equal(actual, expected);
    }
}

static void each_tenant_has_a_key_that_survives_a_restart(void **)
{
    g_autofree char *key = g_strdup(tg_admission_get_digest_key(fixture.admission, "t"));

    assert_int_equal(strlen(key), strlen(KEY));
    assert_string_not_equal(tg_admission_get_digest_key(fixture.admission, "u"), key);
    crash_and_restart();
    assert_string_equal(tg_admission_get_digest_key(fixture.admission, "t"), key);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(up_to_64_kib_it_is_blake2b_with_or_without_a_key),
        cmocka_unit_test(past_64_kib_it_depends_on_the_key_and_each_byte_but_not_on_chunking),
        cmocka_unit_test(the_fast_digest_depends_on_the_key_prefix_and_body_but_not_on_chunking),
        cmocka_unit_test(a_whole_body_digest_depends_on_the_secret_prefix_and_each_byte),
        fixture_test(each_tenant_has_a_key_that_survives_a_restart),
    };

    return sodium_init() < 0 ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}
