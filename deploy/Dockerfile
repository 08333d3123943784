# One image for the scheduler, the workers and the job, since Dask needs their versions to match.
# From the project's root: docker build -f deploy/Dockerfile -t dsemiboost:0.2.0 .
FROM python:3.15.1-slim AS build
WORKDIR /source
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY dsemiboost dsemiboost
RUN python -m venv /opt/dsemiboost \
    && /opt/dsemiboost/bin/pip install --no-cache-dir --constraint constraints.txt ".[s3]" bokeh

FROM python:3.15.1-slim
COPY --from=build /opt/dsemiboost /opt/dsemiboost
# LightGBM needs the OpenMP runtime.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home dsemiboost && install -d -o dsemiboost -g dsemiboost /models
# A home under /tmp lets the root file system be read-only.
ENV PATH=/opt/dsemiboost/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 10001
WORKDIR /tmp
CMD ["dsemiboost", "--help"]
