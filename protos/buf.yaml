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
    RPC_REQUEST_STANDARD_NAME:
      - chairlift/v1/inference.proto
