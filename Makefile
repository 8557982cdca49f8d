PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
# Generated code refuses older runtimes, so this is the floor that pyproject.toml declares.
PROTOC_RELEASE := 1.76.0
PROTOC_ENV := .tools/protoc-$(PROTOC_RELEASE)
STUBS_DIR ?= .

.PHONY: install run test lint protos

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[test]'
	touch $@

run: install
	$(BIN)/chairlift serve $(MODEL)

test: install
	$(BIN)/pytest

$(PROTOC_ENV)/installed:
	$(PYTHON) -m venv $(PROTOC_ENV)
	$(PROTOC_ENV)/bin/pip install -q grpcio-tools==$(PROTOC_RELEASE)
	touch $@

protos: $(PROTOC_ENV)/installed
	$(PROTOC_ENV)/bin/python -m grpc_tools.protoc -Iprotos --python_out=$(STUBS_DIR) \
		--pyi_out=$(STUBS_DIR) $$(find protos -name '*.proto')
	$(PROTOC_ENV)/bin/python -m grpc_tools.protoc -Iprotos --grpc_python_out=$(STUBS_DIR) \
		$$(grep -rl '^service ' protos)
