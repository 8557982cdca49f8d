version: v2
lint:
  use:
    - STANDARD
    - COMMENT_ENUM
    - COMMENT_ENUM_VALUE
    - COMMENT_FIELD
    - COMMENT_MESSAGE
    - COMMENT_ONEOF
    - COMMENT_RPC
    - COMMENT_SERVICE
  ignore_only:
    # The public service is `Inference`, and `Complete` takes the same `Start` as `Generate`.
    SERVICE_SUFFIX:
      - chairlift/v1/inference.proto
    # A gateway passes `GetStats` on to the scheduler as it is.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - chairlift/v1/inference.proto
      - chairlift/link/v1/link.proto
    RPC_REQUEST_STANDARD_NAME:
      - chairlift/v1/inference.proto
