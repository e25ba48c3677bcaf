# Reads `cuobjdump -sass` of one kernel. Prints its instructions, and then the most atomics, fences and
# loads on any path that posts with no wait: it does not sleep, branch backwards or leave early.

/^ +\/\*[0-9a-f]+\*\/ / && !ended {
    address = substr($1, 3, length($1) - 4)
    sub(/^ +[^ ]+ +/, "")
    sub(/ *;.*/, "")
    guard[count + 1] = $1 ~ /^@/ ? substr($1, 2) : ""
    sub(/^@[^ ]+ +/, "")
    # The padding starts with a branch to itself.
    if ($1 == "BRA" && $2 ~ "^0x0*" substr(address, match(address, /[^0]/)) "$") { ended = 1; next }
    text[++count] = $0
    sub(/^0+/, "", address)
    line["0x" address] = count
}

# `known` lists the guards that hold, such as " P0 !P1 ".
function walk(at, known, atomics, fences, loads,    name, opposite, words, last, nth) {
    for (; at <= count; at++) {
        last = split(text[at], words, /[ ,]+/)
        # A generic atomic falls back to this if its address is not global, and a QP's always is.
        if (words[1] ~ /^QSPC/) return
        if (guard[at] != "" && words[1] ~ /^(BRA|EXIT|MEMBAR|ATOM|RED|LDG?\.)/) {
            opposite = guard[at] ~ /^!/ ? substr(guard[at], 2) : "!" guard[at]
            if (index(known, " " opposite " ")) continue
            if (!index(known, " " guard[at] " ")) walk(at + 1, known opposite " ", atomics, fences, loads)
            known = known guard[at] " "
        }
        if (words[1] == "NANOSLEEP" || words[1] == "EXIT" && at < count) return
        if (words[1] == "BRA") {
            # It has a second condition.
            if (last > 2) walk(at + 1, known, atomics, fences, loads)
            if (line[words[last]] <= at) return
            at = line[words[last]] - 1
            continue
        }
        atomics += words[1] ~ /^(ATOMG?|REDG?)\./
        fences += words[1] ~ /^MEMBAR/
        loads += words[1] ~ /^LDG?\./
        # Whatever names a predicate may have set it.
        for (nth = 2; nth <= last; nth++)
            if (words[nth] ~ /^U?P[0-9]$/) while (sub(" !?" words[nth] " ", " ", known)) {}
    }
    if (atomics > most_atomics) most_atomics = atomics
    if (fences > most_fences) most_fences = fences
    if (loads > most_loads) most_loads = loads
}

END {
    walk(1, " ", 0, 0, 0)
    print count, most_atomics + 0, most_fences + 0, most_loads + 0
}
