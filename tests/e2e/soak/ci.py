"""The brief forms of the soak tests, and proof that each of their checks can fail."""

import shutil

from soak import describe, run_job  # isort: skip, since it finds the next one
from cluster import Case, main

SECONDS = 5


class Brief(Case):
    def play(self, test, cases):
        def check(cluster, seed):
            outcome = run_job(test, cluster, seed, SECONDS)
            print(describe(outcome))
            self.assertNotIn("failure", outcome)
            self.assertGreater(outcome["counts"]["checked calls"], 0)
            self.assertGreater(sum(outcome["faults"].values()), 0)

        self.each(check, cases)

    def test_random_programs_are_exact_under_faults(self):
        self.play("programs", [("ring", 1), ("switch-rdma", 2), ("pair-shared", 3)])

    def test_random_recoveries_are_exact_and_leak_nothing_under_faults(self):
        self.play("recovery", [("ring-rdma", 4), ("switch", 5), ("pair", 6)])


class Planted(Case):
    def expect(self, words, test, plant, seconds=0, **options):
        outcome = run_job(test, "pair", 1, seconds, plant=plant, **options)
        self.assertRegex(outcome.get("failure", "it passed"), words)
        self.assertIn(f"--test {test} --cluster pair --seed 1", describe(outcome))
        shutil.rmtree(outcome["logs"])

    def test_one_wrong_bit_fails(self):
        self.expect("rank 0 of 2: .* of the output is", "programs", "wrong-bit", 60)

    def test_a_hang_fails(self):
        self.expect("^hang: the end of a round", "programs", "hang", 60, patience=1)

    def test_a_false_death_fails(self):
        self.expect("^false death: .*has ended", "programs", "death")

    def test_an_error_fails_though_no_call_returns_it(self):
        self.expect("^an error that the program did not ask for", "programs", "error")

    def test_each_kind_of_leak_fails(self):
        def check(plant):
            self.expect(f"rank 1 of 2: leak: .*{plant}", "recovery", plant)

        self.each(check, [("rings",), ("threads",), ("descriptors",), ("heap",), ("mapped",)])


if __name__ == "__main__":
    main()
