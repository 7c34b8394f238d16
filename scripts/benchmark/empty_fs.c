/* A filesystem that accepts new files and keeps nothing: the most that FUSE allows an untar.
 * Usage: empty_fs DIR */
#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fuse_lowlevel.h>
#include <stddef.h>

static const double TTL = 3600;
static fuse_ino_t last_inode = FUSE_ROOT_ID;

/* Directories have odd numbers, so there is nothing to look up. */
static struct stat attributes(fuse_ino_t inode) {
    return (struct stat){.st_ino = inode, .st_nlink = 1, .st_mode = (inode % 2 ? S_IFDIR : S_IFREG) | 0755};
}

static struct fuse_entry_param new_entry(int is_dir) {
    fuse_ino_t inode = (last_inode += 2) + !is_dir;
    return (struct fuse_entry_param){
        .ino = inode, .attr = attributes(inode), .attr_timeout = TTL, .entry_timeout = TTL};
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name) {
    fuse_reply_err(request, ENOENT);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    struct stat found = attributes(inode);
    fuse_reply_attr(request, &found, TTL);
}

static void on_setattr(fuse_req_t request, fuse_ino_t inode, struct stat *wanted, int which,
                       struct fuse_file_info *file) {
    on_getattr(request, inode, file);
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode) {
    struct fuse_entry_param entry = new_entry(1);
    fuse_reply_entry(request, &entry);
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file) {
    struct fuse_entry_param entry = new_entry(0);
    fuse_reply_create(request, &entry, file);
}

static void on_write(fuse_req_t request, fuse_ino_t inode, const char *data, size_t size,
                     off_t offset, struct fuse_file_info *file) {
    fuse_reply_write(request, size);
}

static void on_flush(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file) {
    fuse_reply_err(request, 0);
}

int main(int count, char **words) {
    const struct fuse_lowlevel_ops calls = {
        .lookup = on_lookup, .getattr = on_getattr, .setattr = on_setattr, .mkdir = on_mkdir,
        .create = on_create, .write = on_write,     .flush = on_flush,
    };
    struct fuse_args arguments = FUSE_ARGS_INIT(1, words);
    struct fuse_session *session = fuse_session_new(&arguments, &calls, sizeof calls, NULL);
    return count != 2 || !session || fuse_session_mount(session, words[1]) || fuse_session_loop(session);
}
