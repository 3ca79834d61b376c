# The agent and tollctl. From the top of the checkout: docker build -f packaging/container/Dockerfile -t tollgate .
#
# This file has not been built by a container engine. tests/install/run runs its RUN lines and its entrypoint in
# debootstrap roots.

FROM debian:12-slim AS build
# Debian 12 has no GCC 16, so scripts/install-packages takes conda-forge's. Nothing of it reaches the final image.
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/
COPY . /src
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates
RUN cd /src && scripts/install-packages build deb && make -s clean && make -s -j"$(nproc)" deb

FROM debian:12-slim
COPY --from=build /src/build/deb/tollgate_*.deb /tmp/
# A fixed id, so that a gateway in another container can be given the group.
RUN useradd --uid 9791 --user-group --home-dir /var/lib/tollgate --shell /usr/sbin/nologin tollgate
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends systemd-standalone-sysusers /tmp/tollgate_*.deb && rm -r /tmp/*.deb /var/lib/apt/lists
COPY packaging/container/entrypoint /entrypoint
VOLUME /var/lib/tollgate
HEALTHCHECK CMD ["tollctl", "status"]
ENTRYPOINT ["/entrypoint"]
