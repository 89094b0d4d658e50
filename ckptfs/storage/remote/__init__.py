"""Files behind URLs. Nothing here is imported until a URL is named.

urls                  the name of a URL, and the secrets that are kept out of it
store, http, s3, other, schemes    single requests, for each kind of server
calls                 time-outs, retries, and waiting for an answer
lookup                what exists, remembered for a moment
file, pages, ahead    reading
upload                writing
"""
