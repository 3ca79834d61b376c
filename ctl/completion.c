#include "ctl/completion.h"

#include "ctl/command_table.h"
#include "lib/base/text.h"

#include <net/if.h>
#include <stdio.h>

struct completion {
    const char *typed;
    const char *prefix; /* prepended to each candidate, such as "plan=" */
};

static void print_candidate(const struct completion *c, const char *word, const char *suffix)
{
    g_autofree char *candidate = g_strconcat(c->prefix, word, suffix, NULL);

    if (g_str_has_prefix(candidate, c->typed))
        puts(candidate);
}

static void complete_alternatives(const struct completion *c, const char *alternatives)
{
    g_auto(GStrv) words = g_strsplit(alternatives, "|", -1);

    for (char **word = words; *word; word++)
        print_candidate(c, *word, "");
}

static void print_row_name(json_object *row, void *completion)
{
    print_candidate(completion, tg_json_get_string(row, "name"), "");
}

/* Prints nothing if the agent cannot be reached. */
static void complete_object_names(struct completion *c, enum tg_object_kind kind)
{
    tg_json_string(tg_ctl_begin_request(&tg_ctl, "list"), "kind", tg_kind_names[kind]);
    (void)tg_ctl_send_request(&tg_ctl, print_row_name, c);
}

static void complete_interfaces(const struct completion *c)
{
    struct if_nameindex *interfaces = if_nameindex();

    for (const struct if_nameindex *each = interfaces; each && each->if_name; each++)
        print_candidate(c, each->if_name, "");
    g_clear_pointer(&interfaces, if_freenameindex);
}

static void complete_options(const struct completion *c, const GOptionEntry *options)
{
    for (; options->long_name; options++)
        print_candidate(&(struct completion){c->typed, "--"}, options->long_name, "");
}

static void complete_option_values(struct completion *c, const GOptionEntry *option)
{
    int kind = tg_text_find(tg_kind_names, TG_KIND_COUNT, option->long_name);

    if (kind > TG_HOST)
        complete_object_names(c, kind);
    else if (option->arg_description && strchr(option->arg_description, '|'))
        complete_alternatives(c, option->arg_description);
}

static void complete_field_values(struct completion *c, enum tg_field field)
{
    enum tg_syntax syntax = tg_fields[field].syntax;

    for (int mode = 0; syntax == TG_AS_MODE && mode < TG_MODE_COUNT; mode++)
        print_candidate(c, tg_mode_names[mode], "");
    if (syntax == TG_AS_FLAG)
        complete_alternatives(c, "true|false");
    else if (syntax == TG_AS_NAME || field == TG_F_MODELS)
        complete_object_names(c, field == TG_F_PLAN           ? TG_PLAN
                                 : field == TG_F_DEFAULT_TYPE ? TG_TYPE
                                                              : TG_MODEL);
}

static void complete_fields(const struct completion *c, enum tg_object_kind kind)
{
    for (int field = 0; field < TG_FIELD_COUNT; field++) {
        g_autofree char *prefix = g_strconcat(tg_fields[field].name, "=", NULL);

        if (!(tg_fields[field].kind_mask & 1 << kind))
            continue;
        if (g_str_has_prefix(c->typed, prefix))
            complete_field_values(&(struct completion){c->typed, prefix}, field);
        else
            print_candidate(c, prefix, "");
    }
}

/* `usage` starts with a placeholder for the first argument, and shows each accepted key as key=N. */
static void complete_arguments(struct completion *c, const char *usage, int kind, bool is_first)
{
    g_auto(GStrv) parts = g_strsplit_set(usage + (*usage == '['), " []=", -1);
    const char *expected = parts[0] ?: "";

    if (strcmp(expected, "IF") == 0)
        complete_interfaces(c);
    else if (is_first && strcmp(expected, "TENANT") == 0)
        complete_object_names(c, TG_TENANT);
    else if (is_first && strcmp(expected, "NAME") == 0 && kind > TG_HOST)
        complete_object_names(c, kind);
    else if (kind >= 0 && strstr(usage, "key=value"))
        complete_fields(c, kind);
    else
        for (char **part = parts; *part; part++)
            if (g_strcmp0(part[1], "N") == 0 && g_ascii_islower(**part))
                print_candidate(c, *part, "=");
}

static void complete_words(struct completion *c, char **words)
{
    const struct tg_ctl_command *command = tg_ctl_find_command(words);
    guint count = g_strv_length(words);

    for (const struct tg_ctl_command *const *each = tg_ctl_get_commands(); *each; each++)
        if (count == 0)
            complete_alternatives(c, (*each)->noun);
        else if (count == 1 && (*each)->verb && tg_ctl_has_noun(*each, words[0]))
            print_candidate(c, (*each)->verb, "");
    if (!command)
        return;

    int arg_count = count - (command->verb ? 2 : 1);

    if (arg_count < command->max_args)
        complete_arguments(c, command->usage, tg_text_find(tg_kind_names, TG_KIND_COUNT, words[0]),
                           arg_count == 0);
}

void tg_ctl_print_completions(char **arguments)
{
    guint count = g_strv_length(arguments);
    struct completion c = {count ? g_steal_pointer(&arguments[--count]) : "", ""};
    g_autofree char **words = tg_ctl_get_positional_args(arguments);
    const struct tg_ctl_command *command = tg_ctl_find_command(words);
    const GOptionEntry *pending = count ? tg_ctl_find_value_option(command, arguments[count - 1]) : NULL;
    g_autofree GOptionEntry *options = tg_ctl_get_options(command);

    for (guint i = 1; i < count && !tg_ctl.run_dir; i++)
        if (strcmp(arguments[i - 1], "--run-dir") == 0)
            tg_ctl.run_dir = g_strdup(arguments[i]);
    if (pending) {
        complete_option_values(&c, pending);
    } else if (*c.typed == '-') {
        print_candidate(&c, "--help", "");
        complete_options(&c, tg_ctl_common_options);
        complete_options(&c, options);
    } else {
        complete_words(&c, words);
    }
}
