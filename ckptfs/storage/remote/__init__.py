"""Files behind URLs. Nothing here is imported until a URL is named.

urls                  the name of a URL, and the secrets that are kept out of it
store, schemes        what a kind of server provides, and which one serves a URL
http, s3, gcs, hub, fsspec_store    single requests, for each kind
calls                 time-outs, retries, and waiting for an answer
lookup                what exists, remembered for a moment
file, pages, ahead    reading
upload                writing
"""
