"""Every command explains itself."""

import re
import shlex
import subprocess
import unittest

from user import BRAID, ROOT, Case

COMMANDS = re.findall(r"^  ([a-z]+)  ", subprocess.getoutput(f"{BRAID} --help"), re.MULTILINE)


class Help(Case):
    def test_each_has_an_example_with_real_flags_and_a_place_in_the_man_page(self):
        self.assertLessEqual({"bench", "cp", "run", "top"}, set(COMMANDS))
        self.braid(self.folder, BRAID, program=ROOT / "packaging/man/from-help")
        page = (self.folder / "braid.1").read_text()
        for command in COMMANDS:
            with self.subTest(command):
                text, found, examples = self.braid(command, "--help").stdout.partition("\nExample")
                self.assertTrue(found)
                own = re.findall(rf"braid {command}\b(.*?)(?: -- |[|)&]|$)", examples, re.MULTILINE)
                self.assertTrue(own)
                for flag in re.findall(r" (--?[a-z][\w-]*)", " ".join(own)):
                    self.assertRegex(text, rf" {flag}\b")
                self.assertRegex(page, rf"\.TP\n\.BR braid\\-{command} \(1\)")

    def test_each_suggests_a_flag(self):
        for command in COMMANDS:
            with self.subTest(command):
                self.braid(command, "--hlep", status=2, says="did you mean --help?")

    def test_suggestions_are_near_or_absent(self):
        for line, says in (
            ("rnu", "did you mean `braid run`?"),
            ("benchmark", "did you mean `braid bench`?"),
            ("run -n 2 --detatch true", "did you mean --detach?"),
            ("cp a b --hostss=a", "no option is called '--hostss'; did you mean --hosts?"),
            ("top -once", "did you mean --once?"),
            ("bench all_reduce --then reduce --itres 3", "did you mean --iters?"),
            ("top -h", "did you mean --help?"),
            ("top --host a", "is ambiguous"),
            ("top --once=1", "doesn't allow an argument"),
            ("logs -fx", "invalid option -- 'x'"),
            ("top --stuck", "requires an argument"),
            ("top --zebra", "unrecognized option"),
            ("top --" + "x" * 999, "unrecognized option"),
        ):
            self.braid(*line.split(), status=2, says=says)
        self.assertNotIn("did you mean", self.braid("zebra", status=2).stderr)

    def test_a_programs_own_flags_are_left_alone(self):
        line = ["run", "-n", "1", "--nccl", "--worker-arg", "--hots", "echo", "--hots"]
        self.assertEqual(self.braid(*line).stdout, "[0] --hots\n")

    def test_bash_completes_commands_and_flags(self):
        for words, wanted in (
            (["to"], "top"),
            (["run", "--det"], "--detach"),
            (["run", "--", "-"], ""),
        ):
            script = (
                f". {shlex.quote(str(ROOT))}/packaging/completion.bash; COMP_CWORD={len(words)}; "
                f'COMP_WORDS=(braid {shlex.join(words)}); _braid {BRAID}; echo "${{COMPREPLY[@]}}"'
            )
            self.assertEqual(self.braid("-c", script, program="bash").stdout.strip(), wanted)


if __name__ == "__main__":
    unittest.main()
