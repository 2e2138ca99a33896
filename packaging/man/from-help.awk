# Turns argp's help, with no line wrapped, into a man page. The environment gives the page's `name`,
# its `summary` and Braid's `version`.

BEGIN {
    ESCAPE["\\"] = "\\e"
    ESCAPE["-"] = "\\-"
    ESCAPE["'"] = "\\(aq"
    ESCAPE["\""] = "\\(dq"
    ESCAPE["~"] = "\\(ti"
    printf ".TH %s 1 \"\" \"Braid %s\" \"User Commands\"\n", toupper(ENVIRON["name"]), ENVIRON["version"]
    print ".nh\n.ad l"
    enter("NAME")
    print roff(ENVIRON["name"] " - " ENVIRON["summary"])
}

# Text as roff, with `code` in bold.
function roff(text,    out, i, c, in_code) {
    out = text ~ /^\./ ? "\\&" : ""
    for (i = 1; i <= length(text); i++) {
        c = substr(text, i, 1)
        if (c == "`") {
            in_code = !in_code
            c = in_code ? "\\fB" : "\\fR"
        } else if (c in ESCAPE) {
            c = ESCAPE[c]
        }
        out = out c
    }
    return out
}

# Starts a section. Returns 0 if it is the current one already.
function enter(title) {
    if (section == title)
        return 0
    section = title
    print ".SH " title
    return 1
}

/^ *$/ { next }

/^(Usage|  or): / {
    sub(/^[^:]*: +/, "")
    if (!enter("SYNOPSIS"))
        print ".br"
    print roff($0)
    next
}

/^Examples?:$/ {
    enter("EXAMPLES")
    next
}

section == "EXAMPLES" && /^  / {
    print ".PP\n.EX\n" roff(substr($0, 3)) "\n.EE"
    next
}

/^ (Commands|Options):$/ {
    enter(toupper(substr($1, 1, length($1) - 1)))
    next
}

# The heading of a group of options.
/^ [^ ]/ {
    enter("OPTIONS")
    sub(/:$/, "")
    print ".SS " roff(substr($0, 2))
    in_group = 1
    next
}

# A command or an option, then a gap, then what it does.
/^  / {
    sub(/^ +/, "")
    gap = match($0, /  +/) ? RSTART : length($0) + 1
    term = substr($0, 1, gap - 1)
    meaning = substr($0, gap)
    sub(/^ +/, "", meaning)
    if (section == "COMMANDS") {
        print ".TP\n.BR " roff("braid-" term) " (1)"
    } else {
        enter("OPTIONS")
        if (in_group && term ~ /--help$/)
            print ".SS Help"
        print ".TP\n\\fB" roff(term) "\\fR"
    }
    print roff(meaning)
    next
}

{
    if (!enter(section == "SYNOPSIS" || section == "DESCRIPTION" ? "DESCRIPTION" : "NOTES"))
        print ".PP"
    print roff($0)
}
