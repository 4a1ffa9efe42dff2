# In the checkout: docker build --file deploy/Dockerfile --tag shardwalk .
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
# The walk models need no torch, and without it the image is far smaller.
ARG EXTRAS=monitoring,parquet,s3,torch
COPY . /source
RUN python -m venv /opt/shardwalk && /opt/shardwalk/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.11-slim-bookworm
COPY --from=build /opt/shardwalk /opt/shardwalk
ENV PATH=/opt/shardwalk/bin:$PATH
RUN useradd --uid 10001 shardwalk && install --directory --owner shardwalk /data
USER 10001
WORKDIR /data
CMD ["shardwalk", "--help"]
