"""From a QKV matmul to attention: head norms, rotary embedding and the KV write."""
