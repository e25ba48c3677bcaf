// Runs every case, or those whose names contain the first argument.

#include "check.h"
#include <stdarg.h>
#include <stdio.h>

static struct {
    const char *name;
    void (*run)(void);
} cases[512];
static size_t case_count;
static const char *current = "start-up";

static void *lent[2048];
static size_t lent_count;

void add_case(const char *name, void run(void))
{
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void failed(const char *file, int line, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    fprintf(stderr, "%s:%d: in %s: ", file, line, current);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
    _Exit(EXIT_FAILURE);
}

void check_equal(const char *file, int line, const char *text, uint64_t got, uint64_t wanted)
{
    if (got != wanted)
        failed(file, line, "%s is %#lx, not %#lx", text, got, wanted);
}

void check_result(const char *file, int line, const char *text, int got, int wanted)
{
    if (got != wanted)
        failed(file, line, "%s gave %d (%s), not %d; the last set-up error was: %s", text, got,
               ringbell_strerror(got), wanted, ringbell_last_error());
}

void check_cause(const char *file, int line, const char *words)
{
    if (!strstr(ringbell_last_error(), words))
        failed(file, line, "no `%s` in `%s`", words, ringbell_last_error());
}

void *storage(size_t size)
{
    CHECK(lent_count < COUNT(lent));
    CHECK(posix_memalign(&lent[lent_count], ringbell_storage_alignment(), size) == 0);
    return lent[lent_count++];
}

void collect(const ringbell_completion *completion, void *context)
{
    struct reports *reports = context;
    CHECK(reports->count < (int)COUNT(reports->list));
    reports->list[reports->count++] = *completion;
}

int main(int argc, char **argv)
{
    int passed = 0;
    for (size_t i = 0; i < case_count; i++) {
        if (argc > 1 && !strstr(cases[i].name, argv[1]))
            continue;
        current = cases[i].name;
        cases[i].run();
        while (lent_count)
            free(lent[--lent_count]);
        passed++;
    }
    printf("%d cases passed\n", passed);
    return passed == 0;
}
