/* Fuzzes policy files. Applying the export of an accepted file must change nothing. */
#include "lib/policy/yaml_file.h"

#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const char *data, size_t length);

/* Returns the number of objects that `text` changed, or -1 if it was rejected. */
static int apply_text(struct tg_policy *policy, const char *text, size_t length)
{
    g_autoptr(tg_change) change = tg_change_new();
    int file = memfd_create("policy", 0);
    g_autofree char *path = g_strdup_printf("/proc/self/fd/%d", file);
    struct tg_error err = {};

    g_assert(write(file, text, length) == (ssize_t)length);

    int status = tg_yaml_read(path, change, &err) ?: tg_policy_apply(policy, change, &err);

    close(file);
    g_assert(status == 0 || *err.text);
    return status ? -1 : (int)change->edits->len;
}

int LLVMFuzzerTestOneInput(const char *data, size_t length)
{
    struct tg_policy *policy = tg_policy_new(100);
    bool accepted = apply_text(policy, data, length) >= 0;
    g_autoptr(GPtrArray) objects = tg_policy_list_all(policy);
    g_autofree char *text = NULL;
    FILE *exported = open_memstream(&text, &length);
    struct tg_error err;

    for (guint i = 0; !accepted && i < objects->len; i++)
        g_assert(tg_policy_is_permanent(objects->pdata[i]) &&
                 !((struct tg_policy_object *)objects->pdata[i])->field_mask);
    g_assert(tg_yaml_write(exported, objects, &err) == 0);
    fclose(exported);
    g_assert(apply_text(policy, text, length) == 0);
    tg_policy_free(policy);
    return 0;
}
