/* The stand-in's two ways to map GPU memory: `mmap` of a dma-buf, which needs this library in
 * LD_PRELOAD, and libgdrapi's calls, for which it is also named libgdrapi.so.2. libcuda.c includes it.
 *
 * Settings, both 0 by default:
 *   mmap     1 for a driver that maps its dma-bufs. As `nv_dma_buf_mmap` can, 2 then maps them read-only
 *            and 3 only in part, and each reports success.
 *   gdrdrv   1 if GDRCopy's kernel module is loaded
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { MAX_EXPORTS = 64 };

struct export {
    dev_t device;
    ino_t inode;
    uint64_t start;
};

static struct export exports[MAX_EXPORTS];
static unsigned exported;

static void *real_mmap(void *at, size_t size, int rights, int flags, int fd, off_t offset)
{
    return (void *)syscall(SYS_mmap, at, size, (long)rights, (long)flags, (long)fd, offset);
}

/* Puts a new block's pages in a file, so that they can be mapped a second time. */
static int back_by_file(uint64_t backing, size_t size)
{
    if (!setting("mmap", 0) && !setting("gdrdrv", 0))
        return -1;
    int file = memfd_create("stand-in-gpu-memory", MFD_CLOEXEC);
    void *pages = sim->view(sim->self, backing, size);
    if (ftruncate(file, size) || real_mmap(pages, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != pages)
        abort();
    return file;
}

/* The block that has every GPU page of a range. */
static struct block *holder(uint64_t start, size_t size)
{
    for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++)
        if (block->kind != UNUSED && start >= (block->start & -GPU_PAGE) &&
            start + size <= ((block->start + block->size + GPU_PAGE - 1) & -GPU_PAGE))
            return block;
    return NULL;
}

static void *map_pages(uint64_t start, size_t size)
{
    struct block *block = holder(start, size);
    REQUIRE(block, (errno = EINVAL, MAP_FAILED));
    return real_mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, block->file, start - block->backing);
}

static void note_export(int fd, uint64_t start)
{
    struct stat file;
    if (setting("mmap", 0) && !fstat(fd, &file))
        exports[exported++ % MAX_EXPORTS] = (struct export){file.st_dev, file.st_ino, start};
}

static void *map_export(const struct export *export, size_t size, off_t offset)
{
    long kind = setting("mmap", 0);
    if (kind == 1)
        return map_pages(export->start + offset, size);
    int file = kind == 2 ? open("/proc/self/exe", O_RDONLY) : memfd_create("stand-in-gpu-memory", 0);
    if (kind == 3 && ftruncate(file, 1))
        abort();
    void *pages = real_mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    return pages;
}

void *mmap(void *at, size_t size, int rights, int flags, int fd, off_t offset)
{
    struct stat file;
    if (exported && flags == MAP_SHARED && !fstat(fd, &file))
        for (struct export *export = exports; export < exports + MAX_EXPORTS; export++)
            if (export->inode == file.st_ino && export->device == file.st_dev) {
                REQUIRE(offset % getpagesize() == 0 && offset + (off_t)size <= file.st_size,
                        (errno = EINVAL, MAP_FAILED));
                return map_export(export, size, offset);
            }
    return real_mmap(at, size, rights, flags, fd, offset);
}

/* libgdrapi. What is not undone, or is undone out of order, counts as a leak. */

struct pinned {
    struct block *block;
    uint64_t start;
    size_t size;
    void *pages;
};

void *gdr_open(void)
{
    REQUIRE(setting("gdrdrv", 0), NULL);
    handles++;
    return &handles;
}

int gdr_close(void *gdr)
{
    ANY_TIME();
    REQUIRE(gdr == &handles, EINVAL);
    handles--;
    return 0;
}

int gdr_pin_buffer(void *gdr, uint64_t start, size_t size, uint64_t token, uint32_t space, struct pinned **pinned)
{
    ANY_TIME();
    struct block *block = holder(start, size);
    REQUIRE(gdr == &handles && !token && !space && size && block && block->rdma_capable, EINVAL);
    *(*pinned = malloc(sizeof **pinned)) = (struct pinned){block, start, size, NULL};
    block->pins++;
    return 0;
}

int gdr_map(void *gdr, struct pinned *pinned, void **pages, size_t size)
{
    ANY_TIME();
    REQUIRE(gdr == &handles && !pinned->pages && pinned->start % GPU_PAGE == 0 && size <= pinned->size, EINVAL);
    *pages = pinned->pages = map_pages(pinned->start, size);
    return 0;
}

int gdr_unmap(void *gdr, struct pinned *pinned, void *pages, size_t size)
{
    ANY_TIME();
    REQUIRE(gdr == &handles && pages == pinned->pages && !munmap(pages, size), EINVAL);
    pinned->pages = NULL;
    return 0;
}

int gdr_unpin_buffer(void *gdr, struct pinned *pinned)
{
    ANY_TIME();
    REQUIRE(gdr == &handles && !pinned->pages, EINVAL);
    pinned->block->pins--;
    free(pinned);
    return 0;
}
