# Installs Debian's base packages into an image that has only their unpacked files.
# envbuild/image/bootstrap.py makes that image.
ARG UNPACKED
FROM ${UNPACKED} AS installed
RUN ["/bin/sh", "/opt/envbuild-bootstrap/install.sh"]

# One layer, without the package files.
FROM scratch
COPY --from=installed / /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["bash"]
