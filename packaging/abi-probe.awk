# Turns the headers into a C program that prints their constants and layouts.

function say(format, values) { printf "printf(\"%s\\n\", %s);\n", format, values }

BEGIN { print "#include <stdio.h>\n#include <ringbell_verbs.h>\nint main(void) {" }
END { print "}" }

# The inlined calls have only private names. What they touch is declared in ringbell.h.
/^ *\/\// || FILENAME ~ /ringbell_inline/ { next }

/^#define RINGBELL_[A-Z0-9_]+ / && $2 !~ /^RINGBELL_(VERSION|API)$/ {
    say("constant " $2 " %llu", "(unsigned long long)(" $2 ")")
}
/^#define RINGBELL_IMMEDIATE\(/ {
    say("macro RINGBELL_IMMEDIATE(0x89abcdef) %#llx", "(unsigned long long)RINGBELL_IMMEDIATE(0x89abcdef)")
}
/^  RINGBELL_[A-Z0-9_]+ = / { say("constant " $1 " %d", $1) }
/^typedef .*\(\*ringbell_/ {
    while ($0 !~ /;$/ && (getline rest) > 0) $0 = $0 rest
    gsub(/ +/, " ")
    say("%s", "\"" $0 "\"")
}

/^}/ { type = "" }
type != "" && /;$/ {
    declaration = $0
    gsub(/^ +|;$/, "", declaration)
    field = declaration
    sub(/\[.*/, "", field)
    sub(/.*[ *]/, "", field)
    say("field " type "." field " at %zu, %zu bytes: " declaration,
        "offsetof(" type ", " field "), sizeof(((" type " *)0)->" field ")")
    # A struct that starts with its size may grow, so only its fields are held.
    if (first && field != "size") say("size " type " %zu", "sizeof(" type ")")
    first = 0
}
/^typedef struct .* \{$/ {
    type = $(NF - 1)
    first = 1
    say("alignment " type " %zu", "_Alignof(" type ")")
}
