# From the root of the checkout: docker build -f deploy/Dockerfile -t shardmill .
FROM python:3.11-slim-bookworm AS base

FROM base AS build
ARG EXTRAS=all
COPY . /src
RUN python -m venv /opt/shardmill \
    && /opt/shardmill/bin/pip install --no-cache-dir "/src[${EXTRAS}]"

FROM base
# tini reaps the processes that a killed slot leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --no-log-init --uid 10001 --user-group shardmill \
    && install -d -o shardmill -g shardmill /data
COPY --from=build /opt/shardmill /opt/shardmill
ENV PATH="/opt/shardmill/bin:${PATH}"
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["tini", "--", "shardmill"]
CMD ["worker"]
