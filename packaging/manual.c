/* Copy a manual page from stdin, filling each line such as @COMMANDS@ from the programs' own tables. */
#include "agent/options.h"
#include "ctl/command_table.h"
#include "lib/base/version.h"

#include <stdio.h>

/* Print `text` escaped for roff, then `end` unescaped. */
static void print_escaped(const char *text, const char *end)
{
    if (*text == '.' || *text == '\'')
        fputs("\\&", stdout);
    for (; *text; text++)
        if (*text == '-' || *text == '\\')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    fputs(end, stdout);
}

static void print_options(const GOptionEntry *option)
{
    for (; option->long_name; option++) {
        fputs(".TP\n\\fB\\-\\-", stdout);
        print_escaped(option->long_name, "\\fR \\fI");
        print_escaped(option->arg_description ?: "", "\\fR\n");
        print_escaped(option->description, ".\n");
    }
}

static void print_commands(void)
{
    for (const struct tg_ctl_command *const *each = tg_ctl_get_commands(); *each; each++) {
        g_autofree char *usage = tg_ctl_format_usage(*each);
        g_autofree GOptionEntry *options = tg_ctl_get_options(*each);

        fputs(".TP\n\\fB", stdout);
        print_escaped(usage, "\\fR\n");
        print_escaped((*each)->summary, g_str_has_suffix((*each)->summary, ".") ? "\n.RS\n" : ".\n.RS\n");
        print_options(options);
        puts(".RE");
    }
}

static void print_fields(void)
{
    for (const struct tg_field_spec *spec = tg_fields; spec < tg_fields + TG_FIELD_COUNT; spec++) {
        const char *separator = "(";

        fputs(".TP\n\\fB", stdout);
        print_escaped(spec->name, "\\fR=\\fI");
        print_escaped(spec->default_text ?: tg_syntax_examples[spec->syntax], "\\fR ");
        for (int kind = 0; kind < TG_KIND_COUNT; kind++) {
            if (spec->kind_mask & 1 << kind) {
                printf("%s%s", separator, tg_kind_names[kind]);
                separator = ", ";
            }
        }
        printf(")\n%c", g_ascii_toupper(*spec->help));
        print_escaped(spec->help + 1, spec->default_text ? ".\nThe default is " : ".\n");
        if (spec->default_text)
            print_escaped(spec->default_text, ".\n");
    }
}

int main(void)
{
    g_autofree char *line = NULL;

    for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
        if (strcmp(g_strchomp(line), "@COMMANDS@") == 0)
            print_commands();
        else if (strcmp(line, "@COMMON_OPTIONS@") == 0)
            print_options(tg_ctl_common_options);
        else if (strcmp(line, "@AGENT_OPTIONS@") == 0)
            print_options(tg_option_entries);
        else if (strcmp(line, "@FIELDS@") == 0)
            print_fields();
        else if (g_str_has_prefix(line, ".TH "))
            printf("%s \"\" \"Tollgate " TG_VERSION "\"\n.nh\n.ad l\n", line);
        else
            puts(line);
    }
    return fflush(stdout) != 0;
}
