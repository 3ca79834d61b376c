#include "lib/bpf/pins.h"

#include "lib/base/fd.h"
#include "lib/net/capabilities.h"

#include <bpf/bpf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/vfs.h>

int tg_pins_check_bpffs(const char *pin_dir, struct tg_error *err)
{
    g_autofree char *path = g_canonicalize_filename(pin_dir, NULL);
    struct statfs file_system;

    while (statfs(path, &file_system)) {
        if (errno != ENOENT)
            return tg_fail_errno(err, -errno, "%s", path);

        char *parent = g_path_get_dirname(path);

        g_free(path);
        path = parent;
    }
    if (file_system.f_type != BPF_FS_MAGIC)
        return tg_fail(err, -ENOTSUP,
                       "%s is not on a BPF file system (mount one: mount -t bpf bpf /sys/fs/bpf)", pin_dir);
    return 0;
}

int tg_pins_lock(const char *pin_dir, struct tg_error *err)
{
    if (tg_check_capabilities(err) || tg_pins_check_bpffs(pin_dir, err))
        return err->code;
    if (g_mkdir_with_parents(pin_dir, 0700))
        return tg_fail_errno(err, -errno, "cannot create %s (a BPF file system allows no dot in a name)",
                             pin_dir);

    TG_AUTO_CLOSE int fd = open(pin_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    if (fd < 0)
        return tg_fail_errno(err, -errno, "cannot open %s", pin_dir);
    if (flock(fd, LOCK_EX | LOCK_NB))
        return tg_fail(err, -EBUSY, "%s is in use by a running agent", pin_dir);
    return tg_take_fd(&fd);
}

/* Dots become colons: bpffs forbids dots, and interface names cannot contain colons. */
char *tg_pins_get_link_dir(const char *pin_dir, const char *interface)
{
    g_autofree char *name = g_strdelimit(g_strdup(interface), "./", ':');

    return g_build_filename(pin_dir, "links", name, NULL);
}

GStrv tg_pins_list_interfaces(const char *pin_dir)
{
    g_autofree char *path = g_build_filename(pin_dir, "links", NULL);
    g_autoptr(GDir) dir = g_dir_open(path, 0, NULL);
    GPtrArray *names = g_ptr_array_new();

    for (const char *name; dir && (name = g_dir_read_name(dir));)
        g_ptr_array_add(names, g_strdelimit(g_strdup(name), ":", '.'));
    g_ptr_array_add(names, NULL);
    return (GStrv)g_ptr_array_free(names, false);
}

int tg_pin_open(const char *dir, const char *name)
{
    g_autofree char *path = g_build_filename(dir, name, NULL);

    return bpf_obj_get(path);
}

int tg_pin_create(int fd, const char *dir, const char *name)
{
    g_autofree char *path = g_build_filename(dir, name, NULL);

    return g_mkdir_with_parents(dir, 0700) ? -errno : bpf_obj_pin(fd, path);
}

void tg_pin_remove(const char *dir, const char *name)
{
    g_autofree char *path = g_build_filename(dir, name, NULL);
    g_autoptr(GDir) directory = g_dir_open(path, 0, NULL);

    for (const char *entry; directory && (entry = g_dir_read_name(directory));) {
        g_autofree char *pin = g_build_filename(path, entry, NULL);

        remove(pin);
    }
    remove(path);
}

bool tg_map_get_info(int map_fd, struct bpf_map_info *info)
{
    *info = (struct bpf_map_info){};
    return map_fd >= 0 && !bpf_obj_get_info_by_fd(map_fd, info, &(uint32_t){sizeof(*info)});
}

bool tg_pins_read_layout(const char *maps_dir, struct tg_layout *layout)
{
    TG_AUTO_CLOSE int map_fd = tg_pin_open(maps_dir, "layout");
    struct bpf_map_info info;

    return tg_map_get_info(map_fd, &info) && info.value_size == sizeof(*layout) &&
           !bpf_map_lookup_elem(map_fd, &(uint32_t){}, layout) && layout->version >= 1 &&
           layout->version <= TG_LAYOUT_VERSION;
}
