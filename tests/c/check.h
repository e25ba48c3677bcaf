// Cases and assertions. Every .c file in this directory is linked into one program.
#ifndef CHECK_H
#define CHECK_H

#include <ringbell.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

// A struct that starts with its size, as a compound literal.
#define SIZED(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

void add_case(const char *name, void run(void));

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }           \
    static void name(void)

__attribute__((noreturn, format(printf, 3, 4))) void failed(const char *file, int line,
                                                            const char *format, ...);
void check_equal(const char *file, int line, const char *text, uint64_t got, uint64_t wanted);
void check_result(const char *file, int line, const char *text, int got, int wanted);
void check_cause(const char *file, int line, const char *words);

#define CHECK(holds) ((holds) ? (void)0 : failed(__FILE__, __LINE__, "%s", #holds))
#define EQUAL(got, wanted) check_equal(__FILE__, __LINE__, #got, got, wanted)
#define GIVES(result, call) check_result(__FILE__, __LINE__, #call, call, RINGBELL_##result)
#define OK(call) check_result(__FILE__, __LINE__, #call, call, RINGBELL_OK)

// The last failed set-up call named its cause in these words.
#define BECAUSE(words) check_cause(__FILE__, __LINE__, words)

// Exactly `size` bytes, so that a memory checker sees any overrun. They last as long as the case.
void *storage(size_t size);

// What a ringbell_report_fn was told.
struct reports {
    int count;
    ringbell_completion list[16];
};
void collect(const ringbell_completion *completion, void *reports);

#endif
