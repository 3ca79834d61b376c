/*
 * Runs the meter on files, to check it against external recordings and tokenizers.
 *
 *     meter usage PATH FILE...      the usage of each response, which must not depend on the chunking
 *     meter estimate                reads "TOKENS BODY" lines; prints each estimate, then learns from TOKENS
 *     meter json-c FILE             the milliseconds of CPU that json-c takes to parse a body
 */
#include "gateway/meter/response_filter.h"
#include "gateway/meter/token_estimator.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/json/writer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PARSE_COUNT 15

static char *read_file(const char *path, size_t *length)
{
    g_autoptr(GError) error = NULL;
    char *data;

    if (!g_file_get_contents(path, &data, length, &error)) {
        tg_log(LOG_WARNING, "%s", error->message);
        exit(1);
    }
    return data;
}

static char *format_usage(enum tg_api api, const char *data, size_t length, size_t split)
{
    struct tg_request_params params = {
        .api = api, .prompt_count = 1, .choice_count = 1, .max_tokens = TG_UNSET};
    g_autoptr(GString) out = g_string_new(NULL);
    struct tg_response_filter response;

    tg_response_filter_init(&response, &params, data[0] != '{');
    tg_response_filter_feed(&response, data, split, out);
    tg_response_filter_feed(&response, data + split, length - split, out);
    tg_response_filter_finish(&response, out);
    struct tg_token_usage count = tg_token_usage_compute(&response.parser);
    tg_response_filter_clear(&response);
    return g_strdup_printf("input %" PRId64 " cached %" PRId64 " output %" PRId64 "%s%s", count.input,
                           count.cached, count.output, count.estimated ? " estimated" : "",
                           response.parser.failed ? " failed" : "");
}

static int print_usage(const char *endpoint, char **paths)
{
    enum tg_api api = tg_api_from_path(endpoint, strlen(endpoint));

    for (size_t length; *paths; paths++) {
        g_autofree char *data = read_file(*paths, &length), *whole = format_usage(api, data, length, 0);
        printf("%s: %s\n", *paths, whole);
        for (size_t split = 1; split < length; split++) {
            g_autofree char *halves = format_usage(api, data, length, split);
            if (strcmp(whole, halves) != 0) {
                tg_log(LOG_WARNING, "split at byte %zu: %s", split, halves);
                return 1;
            }
        }
    }
    return 0;
}

static int print_estimates(void)
{
    static struct tg_estimator estimator;
    struct tg_estimator_key key = tg_estimator_make_key(0, "", "");
    g_autofree char *line = NULL;
    size_t capacity;

    while (getline(&line, &capacity, stdin) > 0) {
        char *body;
        int64_t tokens = strtoll(line, &body, 10);
        struct tg_request_parser request;
        struct tg_error err;

        tg_request_parser_init(&request, TG_API_CHAT, NULL);
        if (tg_request_parser_feed(&request, body, strlen(body), &err) ||
            tg_request_parser_finish(&request, &err)) {
            tg_log(LOG_WARNING, "%s", err.text);
            return 1;
        }
        printf("%" PRId64 "\n", tg_estimate_input(&estimator, key, &request.input));
        tg_estimator_learn_input(&estimator, key, &request.input,
                                 (struct tg_input_estimate){tokens, TG_UNSET}, 0);
    }
    return 0;
}

static int print_json_c_time(const char *path)
{
    g_autofree char *data = read_file(path, NULL);
    tg_time best = INT64_MAX;

    for (int i = 0; i < PARSE_COUNT; i++) {
        tg_time start = tg_read_clock(CLOCK_THREAD_CPUTIME_ID);
        g_autoptr(json_object) tree = json_tokener_parse(data);
        tg_time elapsed = tg_read_clock(CLOCK_THREAD_CPUTIME_ID) - start;
        if (!tree)
            return 1;
        best = MIN(best, elapsed);
    }
    printf("%.2f\n", (double)best / TG_MILLISECOND);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc >= 4 && strcmp(argv[1], "usage") == 0)
        return print_usage(argv[2], argv + 3);
    if (argc == 2 && strcmp(argv[1], "estimate") == 0)
        return print_estimates();
    if (argc == 3 && strcmp(argv[1], "json-c") == 0)
        return print_json_c_time(argv[2]);
    fprintf(stderr, "usage: meter usage PATH FILE... | estimate | json-c FILE\n");
    return 2;
}
