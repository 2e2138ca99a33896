# The front door. CMake does the building, and docs/development.md describes each target.

BUILD ?= build
STAGES := lint native asan tsan fuzz verbs arm

.PHONY: all needs install packages test-ecosystem test-doctor-verbs test-nodes demo test test-gpu test-programs soak format clean $(STAGES:%=test-%)
# Targets share the build folder, each uses every core by itself, and `needs` must end before `all`.
.NOTPARALLEL:

# Installs nothing: it names the packages that are missing.
all:
	@scripts/build product "$(BUILD)"

needs:
	@scripts/install-needs build

install:
	@packaging/install "$(BUILD)"

packages:
	@packaging/build "$(BUILD)" native $(if $(filter x86_64,$(shell uname -m)),arm)

test-ecosystem: needs all
	@tests/e2e/cli/jobs/ecosystem/run "$(BUILD)" $(ONLY)

demo: needs all
	@scripts/with-mps "$(BUILD)/braid" bench all_reduce -n 4 -b 1K -e 64M -f 4

test:
	@scripts/test "$(BUILD)" $(STAGES)

$(STAGES:%=test-%): test-%:
	@scripts/test "$(BUILD)" $*

# CI leaves this out, for its time.
test-doctor-verbs: needs all
	@scripts/install-needs tests
	@tests/softroce/cluster --timeout 600 "$(CURDIR)/tests/softroce/guest/doctor" "$(abspath $(BUILD))"

test-nodes: needs all
	@tests/nodes/run "$(BUILD)" $(ONLY)

test-programs:
	@scripts/build native "$(BUILD)"

# The long forms of the seeded tests. CI runs the brief ones.
FAULTS ?= 10000
ROUNDS ?= 10000
soak: test-programs
	@BUILD="$(BUILD)" tests/e2e/soak/soak.py --faults $(FAULTS) $(if $(SEED),--seed $(SEED))
	@BRAID_DEVICE=cpu ROUNDS=$(ROUNDS) "$(BUILD)/tests/nccl_abandoned"
	@BUILD="$(BUILD)" ROUNDS=$(ROUNDS) python3 -B tests/e2e/library/growth.py

test-gpu: test-programs
	@scripts/test-gpu "$(BUILD)"

format:
	@scripts/lint --fix

# Removes only what CMake made, whatever BUILD names.
clean:
	@for folder in "$(BUILD)" $(foreach kind,asan tsan fuzz arm,"$(BUILD:/=)"-$(kind)); do \
	    if [ -e "$$folder/CMakeCache.txt" ] && [ ! -e "$$folder/CMakeLists.txt" ]; then \
	        rm -rf "$$folder"; \
	    fi; \
	done
